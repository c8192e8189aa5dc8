"""Loading a checkpoint runs no code and imports nothing that it names, and a damaged one gives a clear error."""

import collections
import copy
import io
import pickle
import random
import resource
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

from accelerate_dl_patch import CheckpointError
from accelerate_dl_patch.checkpoint import files, stored
from accelerate_dl_patch.checkpoint.encoding import TAG, decode, encode, from_bytes, to_bytes
from accelerate_dl_patch.state.snapshot import Snapshot
from tests.support.harness import alone
from tests.support.paths import FIXTURES


def tagged(name, value):
    return {TAG: name, "value": value}


def loaded(encoded):
    return decode(from_bytes(to_bytes(encoded)))


def named(module, name):
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def plain_opcodes(value):
    return pickle.dumps(value, 2)[2:-1]


FIRST_PART = named("accelerate_dl_patch.state.snapshot", "_part") + plain_opcodes((0,)) + pickle.REDUCE
CALLS_A_FUNCTION = named("builtins", "len") + plain_opcodes(("abc",)) + pickle.REDUCE + pickle.STOP
ATTRIBUTES = {"as a dict": {"is_plain": False}, "as slots": (None, {"is_plain": False})}


@pytest.mark.parametrize("form", ATTRIBUTES)
def test_a_file_cannot_lift_the_restriction_on_its_own_parts(form):
    inner = tagged("pickle", (CALLS_A_FUNCTION, []))
    lifts = FIRST_PART + plain_opcodes(ATTRIBUTES[form]) + pickle.BUILD + pickle.STOP
    outer = loaded(tagged("pickle", (lifts, [inner])))
    with pytest.raises(CheckpointError, match="tries to change a snapshot"):
        outer.thaw()
    for part in (outer.parts[0], pickle.loads(pickle.dumps(outer)).parts[0]):  # A worker gets a copy.
        with pytest.raises(CheckpointError, match=r"builtins\.len"):
            part.thaw()


def test_a_files_pickle_is_handed_nothing_but_snapshots():
    with pytest.raises(ValueError, match="other snapshots"):
        loaded(tagged("pickle", (FIRST_PART + pickle.STOP, [torch.Size])))


def test_a_file_cannot_change_the_one_class_that_it_may_name():
    key = getattr(pytest.importorskip("datasets.builder"), "Key", None) or pytest.skip("new in datasets 4")
    marks = named("datasets.builder", "Key") + plain_opcodes((None, {"marked": 1})) + pickle.BUILD + pickle.STOP
    loaded(tagged("pickle", (marks, []))).thaw()
    assert not hasattr(key, "marked")
    keys = [key(shard, 0) for shard in range(2000)]
    assert encode(Snapshot(keys))[TAG] == "pickle"
    assert loaded(encode(Snapshot(keys))).thaw() == keys


@pytest.mark.parametrize("module", ["transformers.tokenization_utils_base_of_mine", "megatron.energon.extra", "wave"])
def test_no_module_is_imported_because_a_file_names_it(module):
    class Watch:
        def find_spec(self, name, *_):
            asked.append(name)

    def run():
        sys.meta_path.insert(0, Watch())
        with pytest.raises((ValueError, ImportError)):
            loaded(tagged("record", (module, "State", {}, None)))
        return asked

    asked = []
    assert module not in alone(run)


def test_arrow_data_is_validated():
    encoded = encode(pa.table({"text": ["abc", "defg"]}))
    offsets = np.array([0, 3, 7], np.int32).tobytes()
    assert loaded(encoded)["text"].to_pylist() == ["abc", "defg"]
    encoded["value"] = encoded["value"].replace(offsets, np.array([0, 2**30, 7], np.int32).tobytes())
    with pytest.raises(pa.ArrowInvalid):
        loaded(encoded)


HUGE = tagged("range", (0, 10**12, 1))


@pytest.mark.parametrize(
    "encoded",
    [
        tagged("bytes", 10**12),
        tagged("bytearray", 10**12),
        tagged("set", HUGE),
        tagged("pairs", [HUGE]),
        tagged("deque", (HUGE, None)),
        tagged("ndarray", ("<f8", (10**11,), None)),
        tagged("image", ("L", (10**5, 10**5), b"x", None)),
        tagged("blob", torch.zeros(1, dtype=torch.uint8).expand(10**12)),
    ],
    ids=lambda encoded: encoded[TAG],
)
def test_a_small_value_cannot_ask_for_any_memory(encoded):
    with pytest.raises((TypeError, ValueError)):
        loaded(encoded)


def test_shared_containers_are_refused_before_they_are_walked():
    value = [0]
    for _ in range(80):
        value = [value, value]
    file = io.BytesIO()
    torch.save(value, file)
    with pytest.raises(ValueError, match="twice"):
        from_bytes(file.getvalue())


def test_what_is_nested_too_deeply_for_a_load_is_refused_by_the_save():
    def nested(depth):
        return 0 if not depth else collections.deque([nested(depth - 1)])

    assert loaded(encode(nested(33))) == nested(33)
    with pytest.raises(CheckpointError, match="nested more than 100 deep"):
        encode(nested(34))


def test_what_a_save_writes_a_load_reads():
    config = pytest.importorskip("torch.utils.serialization").config
    long = -(2**2100)
    values = [long, {long: range(long, 0)}, 2**100_000, [2**2039] * 20]
    generator = np.random.RandomState(np.random.PCG64(1))
    with config.patch({"load.mmap": True}):
        assert loaded(encode(values)) == values
        assert loaded(encode(generator)).random() == generator.random()


STRANGE = [None, -1, 2**70, 0.5, "", "x", b"x", [], (), {}, [[]], {"a": 1}, True, HUGE, tagged("unknown", 1)]
TAGS = ["pickle", "frozen", "pairs", "set", "ndarray", "arrow", "record", "ints", "blob", "long", "torch_rng"]


def places_in(value):
    entries = value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
    for key, entry in entries:
        yield (key,)
        if not (isinstance(key, int) and key > 8):  # not every word of a generator's state
            yield from ((key, *rest) for rest in places_in(entry))


def changed(value, place, new):
    if not place:
        return new
    copied = dict(value) if isinstance(value, dict) else list(value)
    copied[place[0]] = changed(value[place[0]], place[1:], new)
    return type(value)(copied)


def mutations(body, chance):
    """Files whose checksums are right: with one value replaced, or with some bytes changed."""
    places = list(places_in(body))
    for _ in range(25):
        new = copy.deepcopy(chance.choice(STRANGE))
        yield to_bytes(changed(body, chance.choice(places), chance.choice([new, tagged(chance.choice(TAGS), new)])))
    for _ in range(10):
        data = bytearray(to_bytes(body))
        data[chance.randrange(min(len(data), 3000))] = chance.randrange(256)
        yield bytes(data)


@pytest.mark.parametrize("name", ["indexed", "datasets", "dispatched", "nodes", "webdataset", "trainer"])
@pytest.mark.parametrize("version", [3, stored.FORMAT])
def test_a_changed_position_file_loads_or_raises_checkpoint_error(version, name):
    def run():
        folder = FIXTURES / f"format{version}" / name
        path = next(folder.glob(".cache/huggingface/*rank0.bin"), folder / "dl_position_0_rank0.bin")
        body = from_bytes(path.read_bytes().partition(b"\n")[2])
        chance = random.Random(f"{name} {version}")
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        outcomes = collections.Counter()
        for data in mutations(body, chance):
            header = f"accelerate_dl_patch {version} {files._checksum(io.BytesIO(data))}\n".encode()
            try:
                files.parse(io.BytesIO(header + data), path).position.summary()
                outcomes["loaded"] += 1
            except CheckpointError:
                outcomes["refused"] += 1
        return outcomes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory

    outcomes, kilobytes = alone(run)
    assert outcomes["refused"] > 5
    assert kilobytes < 300_000
