"""Earlier releases' checkpoints of other libraries' loaders still resume."""

import pytest

from tests.support.format_cases import CUT, LIBRARIES, as_json, library_script, rest_of
from tests.support.harness import on_ranks
from tests.support.libraries import cases, needs_libraries
from tests.support.paths import FIXTURES

pytestmark = needs_libraries


@pytest.mark.parametrize("version", ["format2", "format3", "format4"])
@pytest.mark.parametrize("name", cases(LIBRARIES))
def test_it_resumes_to_what_the_saving_release_went_on_to(name, version, root):
    folder = FIXTURES / version / name
    assert as_json(on_ranks(1, library_script(name, root).run, folder, CUT)) == rest_of(folder)


def test_a_webdataset_resumes_from_format_4_under_the_earlier_keys(root):
    folder = FIXTURES / "format4-early" / "webdataset"
    assert as_json(on_ranks(1, library_script("webdataset", root).run, folder, CUT)) == rest_of(folder)
