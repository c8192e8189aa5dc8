"""Every check, each in an environment pinned by one cell of accelerate_dl_patch/patching/matrix.json.

`python3 run_nox.py --list` names the sessions. They share their cell's environment, because torch is slow to install.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
CELLS: dict[str, dict[str, str]] = json.loads((ROOT / "accelerate_dl_patch/patching/matrix.json").read_text())
TOOLS = [
    "pytest==9.2.0",
    "pytest-xdist==3.9.0",
    "pytest-timeout==2.4.0",
    "tqdm",
    "packaging",
    "aiohttp",  # for fsspec's own HTTP client
    "hypothesis==6.177.3; python_version > '3.10'",
    "hypothesis; python_version == '3.10'",
]
RUFF = "ruff==0.17.8"
LINTERS = [RUFF, "mypy==2.5.0", "types-tqdm"]
# Without their own dependency lists, which pull in torchvision and another torch.
LIBRARIES = ["megatron-energon==7.4.1", "mosaicml-streaming==0.13.0", "litdata==0.2.76", "trl==1.20.0"]
LIBRARY_NEEDS = [
    *("webdataset==1.0.2", "multi-storage-client==1.7.0", "rapidyaml==0.15.2", "braceexpand", "click", "filetype"),
    *("pillow", "Brotli", "python-snappy", "xxhash", "zstd", "catalogue", "lightning-utilities", "tifffile"),
    *("requests", "boto3"),
]
MATRIX_TESTS = ["-m", "matrix and not thorough"]
PYTEST = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8"]

nox.options.default_venv_backend = "none"  # `Environment` makes them.
nox.options.sessions = ["lint", "tests"]


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def working_python(version: str) -> str | None:
    if sys.version.startswith(f"{version}."):
        return sys.executable
    found = shutil.which(f"python{version}")
    # pyenv puts a name on the path for every version that it has, but only the selected ones run.
    if found and succeeds(found, "--version"):
        return found
    return None


def requirements(pins: dict[str, str]) -> list[str]:
    """What pip installs in a cell. An empty pin stands for the newest release."""
    packages = []
    for name, version in pins.items():
        if name != "python":
            packages.append(f"{name}=={version}" if version else name)
    packages += TOOLS
    if pins["accelerate"] == "0.20.3":
        packages.append("setuptools<81")  # That release imports pkg_resources.
    return packages


class Environment:
    """A folder under `.nox/` with the pins of one cell. It is kept between runs, and made anew if the pins change."""

    def __init__(self, session: nox.Session, name: str = "newest", pins: dict[str, str] | None = None) -> None:
        pins = pins or CELLS[name]
        self._session = session
        self._folder = ROOT / ".nox" / name
        self._log = self._folder / "installed.txt"  # the pins, then each `pip install` that has succeeded
        self.python = self._folder / "bin" / "python"
        if not self._log.exists() or not self._log.read_text().startswith(json.dumps(pins)):
            shutil.rmtree(self._folder, ignore_errors=True)
            if pins["torch"] == CELLS["newest"]["torch"]:
                self._create_venv(pins["python"])
            else:
                self._create_from_conda_forge(pins["python"], pins["torch"])
            self._log.write_text(json.dumps(pins) + "\n")
        self.install(*requirements(pins))

    def _create_venv(self, python: str) -> None:
        interpreter = working_python(python)
        if interpreter is None:
            self._session.warn(f"Python {python} is not installed, so this runs on {sys.version.split()[0]}.")
            interpreter = sys.executable
        if succeeds(interpreter, "-c", "import ensurepip"):
            self._session.run(interpreter, "-m", "venv", str(self._folder), external=True)
        else:  # Debian and Ubuntu leave it out. virtualenv comes with nox, and brings a pip of its own.
            self._session.run(sys.executable, "-m", "virtualenv", "-p", interpreter, str(self._folder), external=True)

    def _create_from_conda_forge(self, python: str, torch: str) -> None:
        """PyPI's torch for Linux comes with gigabytes of CUDA, which would be too much for every cell."""
        if not shutil.which("micromamba"):
            self._session.skip(f"NOT RUN: the CPU build of torch {torch} needs micromamba.")
        # The generic build is the smaller one, but for a new release there may be only the one with MKL.
        build = "cpu_*" if torch == CELLS["next-torch"]["torch"] else "cpu_generic*"
        packages = [f"python={python}", f"pytorch={torch}={build}", "pip"]
        self._session.run("micromamba", "create", "-qy", "-p", str(self._folder), "-c", "conda-forge", *packages)

    def install(self, *arguments: str) -> None:
        line = " ".join(arguments)
        if line not in self._log.read_text().splitlines():
            self.run("-m", "pip", "install", "-q", "--no-compile", "--disable-pip-version-check", *arguments)
            self._log.write_text(f"{self._log.read_text()}{line}\n")

    def install_libraries(self) -> None:
        self.install("--no-deps", *LIBRARIES)
        self.install("--no-warn-conflicts", *LIBRARY_NEEDS)

    def run(self, *arguments: str | Path, **variables: str) -> None:
        # The tests start many interpreters. Without cached bytecode, each one compiles torch anew.
        usual = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": None}
        self._session.run(str(self.python), *map(str, arguments), env={**usual, **variables}, external=True)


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
    Environment(session).run(*PYTEST, "-m", "not thorough and not libraries", *session.posargs)


@nox.session
def thorough(session: nox.Session) -> None:
    """The cases that `tests` leaves out: more ranks, more kinds of data and longer epochs."""
    Environment(session).run(*PYTEST, "-m", "thorough and not libraries", *session.posargs)


@nox.session
def libraries(session: nox.Session) -> None:
    """Energon, Mosaic, LitData, WebDataset, torchdata.nodes, TRL, and the Trainer example."""
    environment = Environment(session)
    environment.install_libraries()
    environment.run(*PYTEST, "--dist", "loadgroup", "-m", "libraries", *session.posargs)


@nox.session
@nox.parametrize("cell", list(CELLS), ids=list(CELLS))
def matrix(session: nox.Session, cell: str) -> None:
    """The multi-rank tests, in each cell."""
    Environment(session, cell).run(*PYTEST, *MATRIX_TESTS, *session.posargs)


@nox.session
def hang(session: nox.Session) -> None:
    """Show that Accelerate 0.20.3 hangs on a DataPipe, and does not with the patch."""
    Environment(session, "oldest").run("-m", "tests.programs.datapipe_hang")


def fetch_accelerates_tests(environment: Environment, folder: Path) -> Path:
    """Its tests of the data loader, which only the sdist has."""
    version = CELLS["newest"]["accelerate"]
    only_the_sdist = ["--no-deps", "--no-binary", ":all:", "--no-build-isolation"]
    environment.run("-m", "pip", "download", "-q", *only_the_sdist, "-d", folder, f"accelerate=={version}")
    suite = folder / "test_data_loader.py"
    with tarfile.open(folder / f"accelerate-{version}.tar.gz") as sdist:
        member = sdist.extractfile(f"accelerate-{version}/tests/{suite.name}")
        assert member is not None
        suite.write_bytes(member.read())
    return suite


@nox.session
def accelerate_tests(session: nox.Session) -> None:
    """Accelerate's own data loader tests and two-rank scripts, with the patch applied."""
    environment = Environment(session)
    environment.install("parameterized")
    with tempfile.TemporaryDirectory() as folder:
        suite = fetch_accelerates_tests(environment, Path(folder))
        chosen = "not equivalent_to_torchdata"  # Four cases want state_dict() to equal torchdata's, key for key.
        environment.run("-m", "accelerate_dl_patch", "run", "-m", "pytest", "-q", suite, "-k", chosen)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    for script in ("test_script", "test_sync", "test_distributed_data_loop"):
        environment.run(*launch, "-m", "tests.programs.accelerate_script", script, ACCELERATE_USE_CPU="true")


@nox.session
def stress(session: nox.Session) -> None:
    """200 kills and notices, each followed by a resume. Then restarts by torchrun on two hosts."""
    environment = Environment(session)
    environment.run("-m", "tests.programs.stress", *session.posargs)
    environment.run("-m", "tests.programs.two_hosts", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks. Writes build/bench.json, build/resume.png and build/stalls.png."""
    environment = Environment(session)
    environment.install_libraries()
    environment.install("--no-warn-conflicts", "grain==0.2.19", "zephon==0.2.0", "matplotlib")
    environment.run("-m", "benchmarks", *session.posargs)


@nox.session
def upstream(session: nox.Session) -> None:
    """Check each staged pull request, and write its patch to build/upstream/."""
    environment = Environment(session)
    environment.install("parameterized", RUFF)
    environment.run("upstream/stage.py", *session.posargs)


@nox.session
def canary(session: nox.Session) -> None:
    """Report which upstream code has changed, then test against the newest releases. `-- --accept` records it."""
    shutil.rmtree(ROOT / ".nox" / "canary", ignore_errors=True)
    unpinned = dict.fromkeys(("accelerate", "torchdata", "datasets", "transformers"), "")
    environment = Environment(session, "canary", CELLS["newest"] | unpinned)
    for_the_report = [flag for flag in session.posargs if flag == "--accept"]
    for_pytest = [flag for flag in session.posargs if flag != "--accept"]
    environment.run("-m", "tests.programs.canary", *for_the_report)
    environment.run(*PYTEST, *MATRIX_TESTS, *for_pytest)


@nox.session
def release(session: nox.Session) -> None:
    """Build the sdist and wheel, then kill and resume a run from a clean install of the wheel and of the git URL."""
    builder = Environment(session)
    builder.install("build")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    builder.run("-m", "build", "--outdir", ROOT / "dist", ROOT)
    (wheel,) = (ROOT / "dist").glob("*.whl")
    for source in (str(wheel), f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            session.run(str(builder.python), "-m", "venv", "clean")
            session.run("clean/bin/pip", "install", "-q", "--no-compile", f"torch=={CELLS['newest']['torch']}", source)
            shutil.copy(ROOT / "examples" / "demo.py", folder)
            session.run("clean/bin/python", "demo.py", "--patched-only", "--torchrun", env={"PYTHONPATH": None})
            session.run("clean/bin/accelerate-dl-patch", "--help", env={"PYTHONPATH": None}, silent=True)


@nox.session
def backends(session: nox.Session) -> None:
    """Kill and resume real runs on FSDP2, device meshes and DeepSpeed, on CPU."""
    environment = Environment(session, "backends", CELLS["newest"])
    environment.install("hjson", "py-cpuinfo", "msgpack", "einops", "ninja", "pydantic", "wheel")
    session.env.update(DS_BUILD_OPS="0", DS_ACCELERATOR="cpu")  # DeepSpeed then compiles nothing and needs no GPU.
    environment.install("--no-deps", "--no-build-isolation", "deepspeed==0.20.3")
    environment.run("-m", "pytest", "-q", "tests/integrations/sharded_runs.py", *session.posargs)


@nox.session
def xla(session: nox.Session) -> None:
    """Save and resume on torch_xla's CPU device."""
    environment = Environment(session, "xla", CELLS["newest"] | {"torch": "2.9.1"})
    environment.install("absl-py", "requests")
    environment.install("--no-deps", "torch_xla==2.9.0")
    libpython = str(environment.python.parents[1] / "lib")  # torch_xla links against it.
    pytest = ["-m", "pytest", "-q", "tests/integrations/xla_runs.py", *session.posargs]
    environment.run(*pytest, LD_LIBRARY_PATH=libpython, PJRT_DEVICE="CPU")
