"""Every check, each in an environment pinned by one cell of accelerate_dl_patch/patching/matrix.json."""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
CELLS: dict[str, dict[str, str]] = json.loads((ROOT / "accelerate_dl_patch/patching/matrix.json").read_text())
TOOLS = ["pytest==9.2.0", "pytest-xdist==3.9.0", "pytest-timeout==2.4.0", "tqdm", "packaging"]
TOOLS += ["hypothesis==6.177.3; python_version > '3.10'", "hypothesis; python_version == '3.10'"]
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "types-tqdm"]
# Without their own dependency lists, which pull in torchvision and another torch.
LIBRARIES = ["megatron-energon==7.4.1", "mosaicml-streaming==0.13.0", "litdata==0.2.76", "trl==1.20.0"]
LIBRARY_NEEDS = [
    *("webdataset==1.0.2", "multi-storage-client==1.7.0", "rapidyaml==0.15.2", "braceexpand", "click", "filetype"),
    *("pillow", "Brotli", "python-snappy", "xxhash", "zstd", "catalogue", "lightning-utilities", "tifffile"),
    *("requests", "boto3"),
]
LIBRARY_TESTS = ["tests/libraries", "tests/test_integration.py"]
MATRIX_TESTS = ["-m", "matrix and not thorough", *(f"--ignore={path}" for path in LIBRARY_TESTS)]
PYTEST = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8"]

nox.options.default_venv_backend = "none"  # Sessions share their cell's environment: torch is slow to install.
nox.options.sessions = ["lint", "tests"]


class Environment:
    def __init__(self, session: nox.Session, name: str = "newest", pins: dict[str, str] | None = None) -> None:
        self._session, pins = session, dict(pins or CELLS[name])
        folder = ROOT / ".nox" / name
        self.python, self._log = folder / "bin" / "python", folder / "installed.txt"
        if not self._log.exists() or not self._log.read_text().startswith(json.dumps(pins)):
            shutil.rmtree(folder, ignore_errors=True)
            self._create(folder, pins["python"], pins["torch"])
            self._log.write_text(json.dumps(pins) + "\n")
        versions = [f"{package}=={version}" if version else package for package, version in pins.items()]
        old = ["setuptools<81"] if pins["accelerate"] == "0.20.3" else []  # It imports pkg_resources.
        self.install(*versions[1:], *TOOLS, *old)

    def _create(self, folder: Path, python: str, torch: str) -> None:
        if torch == CELLS["newest"]["torch"]:
            interpreter = sys.executable if sys.version.startswith(f"{python}.") else shutil.which(f"python{python}")
            if interpreter is None:
                self._session.warn(f"Python {python} is not installed, so this runs on {sys.version.split()[0]}.")
            self._session.run(interpreter or sys.executable, "-m", "venv", str(folder), external=True)
        elif shutil.which("micromamba"):
            packages = [f"python={python}", f"pytorch={torch}=cpu_generic*", "pip"]
            self._session.run("micromamba", "create", "-qy", "-p", str(folder), "-c", "conda-forge", *packages)
        else:
            self._session.skip(f"NOT RUN: the CPU build of torch {torch} needs micromamba.")

    def install(self, *arguments: str) -> None:
        if (line := " ".join(arguments)) not in self._log.read_text().splitlines():
            self.run("-m", "pip", "install", "-q", "--no-compile", "--disable-pip-version-check", *arguments)
            self._log.write_text(f"{self._log.read_text()}{line}\n")

    def install_libraries(self) -> None:
        self.install("--no-deps", *LIBRARIES)
        self.install("--no-warn-conflicts", *LIBRARY_NEEDS)

    def run(self, *arguments: str | Path, **variables: str) -> None:
        variables = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **variables}
        self._session.run(str(self.python), *map(str, arguments), env=variables, external=True)


@nox.session
def demo(session: nox.Session) -> None:
    """Kill a two-rank run and resume it, with and without the patch."""
    Environment(session).run("examples/demo.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, mypy on the source."""
    environment = Environment(session)
    environment.install(*LINTERS)
    environment.run("-m", "ruff", "check", ".")
    environment.run("-m", "ruff", "format", "--check", ".")
    environment.run("-m", "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, on the newest pins."""
    Environment(session).run(*PYTEST, *(f"--ignore={path}" for path in LIBRARY_TESTS), *session.posargs)


@nox.session
def libraries(session: nox.Session) -> None:
    """Energon, Mosaic, LitData, WebDataset, torchdata.nodes, TRL, and the Trainer example."""
    environment = Environment(session)
    environment.install_libraries()
    environment.run(*PYTEST, "--dist", "loadgroup", *LIBRARY_TESTS, *session.posargs)


@nox.session
@nox.parametrize("cell", list(CELLS), ids=list(CELLS))
def matrix(session: nox.Session, cell: str) -> None:
    """The multi-rank tests, in each cell."""
    Environment(session, cell).run(*PYTEST, *MATRIX_TESTS, *session.posargs)


@nox.session
def hang(session: nox.Session) -> None:
    """Show that Accelerate 0.20.3 hangs on a DataPipe, and does not with the patch."""
    Environment(session, "oldest").run("-m", "tests.hosts.datapipe_hang")


@nox.session
def accelerate_tests(session: nox.Session) -> None:
    """Accelerate's own data loader tests and two-rank scripts, with the patch applied."""
    environment, version = Environment(session), CELLS["newest"]["accelerate"]
    environment.install("parameterized")
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "-q", "--no-deps", "--no-binary", ":all:", "--no-build-isolation", "-d", folder]
        environment.run("-m", "pip", *download, f"accelerate=={version}")
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as sdist:
            member = sdist.extractfile(f"accelerate-{version}/tests/test_data_loader.py")
            assert member is not None
            (suite := Path(folder, "test_data_loader.py")).write_bytes(member.read())
        # Four cases want state_dict() to equal torchdata's, key for key.
        environment.run(
            "-m", "accelerate_dl_patch", "run", "-m", "pytest", "-q", suite, "-k", "not equivalent_to_torchdata"
        )
    for script in ("test_script", "test_sync", "test_distributed_data_loop"):
        launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
        environment.run(*launch, "-m", "tests.hosts.accelerate_script", script, ACCELERATE_USE_CPU="true")


@nox.session
def stress(session: nox.Session) -> None:
    """200 SIGKILLs of ranks and workers, each followed by a resume."""
    Environment(session).run("-m", "tests.hosts.stress", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks. Writes build/bench.json and build/resume.png."""
    environment = Environment(session)
    environment.install_libraries()
    environment.install("--no-warn-conflicts", "grain==0.2.19", "matplotlib")
    environment.run("-m", "benchmarks", *session.posargs)


@nox.session
def upstream(session: nox.Session) -> None:
    """Check each staged pull request, and write its patch to build/upstream/."""
    environment = Environment(session)
    environment.install("parameterized", LINTERS[0])
    environment.run("upstream/stage.py", *session.posargs)


@nox.session
def canary(session: nox.Session) -> None:
    """Report which upstream code has changed, then test against the newest releases. `-- --accept` records it."""
    shutil.rmtree(ROOT / ".nox" / "canary", ignore_errors=True)
    unpinned = dict.fromkeys(("accelerate", "torchdata", "datasets", "transformers"), "")
    environment = Environment(session, "canary", CELLS["newest"] | unpinned)
    environment.run("-m", "tests.hosts.canary", *(flag for flag in session.posargs if flag == "--accept"))
    environment.run(*PYTEST, *MATRIX_TESTS, *(flag for flag in session.posargs if flag != "--accept"))


@nox.session
def release(session: nox.Session) -> None:
    """Build the sdist and wheel, then kill and resume a run from a clean install of the wheel and of the git URL."""
    builder = Environment(session)
    builder.install("build")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    builder.run("-m", "build", "--outdir", ROOT / "dist", ROOT)
    for source in (str(next((ROOT / "dist").glob("*.whl"))), f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            session.run(str(builder.python), "-m", "venv", "clean")
            session.run("clean/bin/pip", "install", "-q", "--no-compile", f"torch=={CELLS['newest']['torch']}", source)
            shutil.copy(ROOT / "examples" / "demo.py", folder)
            session.run("clean/bin/python", "demo.py", "--patched-only", env={"PYTHONPATH": None})
            session.run("clean/bin/accelerate-dl-patch", "--help", env={"PYTHONPATH": None}, silent=True)
