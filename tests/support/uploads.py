"""What `upload_folder` would publish of a checkpoint."""

import shutil

from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

TEXT = "private letter"
TOKENS = 0x5EC2E7000  # by which a row shows as a number, in a pickle and in a tensor


def upload(parent, target):
    """Fails if a file that would be published holds a row."""
    names = [str(path.relative_to(parent)) for path in parent.rglob("*") if path.is_file()]
    for name in filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS):
        assert not holds_rows(parent / name), name
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(parent / name, target / name)


def holds_rows(path):
    content = path.read_bytes()
    return TEXT.encode() in content or TOKENS.to_bytes(5, "little")[1:] in content
