import pytest


@pytest.fixture
def write_files(tmp_path):
    """A function that writes text or bytes by relative path, and returns `tmp_path`."""

    def write(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write
