import os
import random
from collections import OrderedDict

import numpy
import pytest
import safetensors.numpy

import smpdc
from smpdc import _buffers


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def trainer(d, rank=0, ranks=1, **options):
    saved, model, optimizer = d.checkpoints(rank=rank, ranks=ranks, **options), {}, {}
    start = saved.restore(model, optimizer)

    def save(step, mark=None):
        model["w"] = optimizer["m"] = numpy.full(3, step if mark is None else mark)
        saved.save(step)
        model["w"][:] = -1
        saved.wait()

    return saved, start, model, save


def test_a_buffer_is_shared_with_its_views_and_outlasts_a_restart(daemon, d, torch):
    with d.buffer(64) as buffer:
        array, tensor = buffer.numpy("float32", (4, 4)), buffer.torch(torch.float32, (4,), offset=16)
        tensor += 2
        assert array[1].tolist() == [2] * 4
        daemon.restart()
        d.commit(put={"w": d.store(buffer, 32)})
    array[0] = 9
    d.load(d.get("w")).torch().zero_()
    assert (d.get("w").size, d.load(d.get("w")).numpy("float32").tolist()) == (32, [0] * 4 + [2] * 4)


def test_buffers_and_blobs_leave_no_descriptor(d):
    before = len(os.listdir("/proc/self/fd"))
    for size in range(20):
        assert bytes(d.load(d.store(b"x" * size)).memory) == b"x" * size
    assert len(os.listdir("/proc/self/fd")) == before


def test_any_plain_tree_comes_back_and_is_a_safetensors_file(d):
    def tree():
        arrays = {
            "a.b": numpy.arange(3, dtype="int8"),
            "a": {"b": numpy.eye(3)[:, 1]},
            "none": numpy.ones((0, 2)),
        }
        plain = {1: (2**80, None, b"\0", {3}), "__metadata__": numpy.float32(1.5), "t": [True, float("inf")]}
        return {**arrays, "plain": OrderedDict(plain), "zero": numpy.array(4)}

    saved, restored = d.checkpoints(), {}
    saved.restore(tree())
    saved.save(0)
    assert saved.restore(restored) == 1
    assert repr(restored) == repr(tree())
    assert safetensors.numpy.load(bytes(d.load(saved.blob()).memory))["a.b"].tolist() == [0, 1, 2]


def test_training_resumes_bit_for_bit(d, torch):
    def train(name, steps):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        nn, loader = torch.nn, numpy.random.default_rng(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
        saved = d.checkpoints(name)
        for step in range(saved.restore(model, optimizer, loader, schedule=schedule), steps):
            optimizer.zero_grad()
            batch = torch.tensor(loader.random((6, 4)) + numpy.random.rand() + random.random()).float()
            model(batch).square().mean().backward()
            optimizer.step(), schedule.step()
            saved.save(step, every=5)
        saved.wait()
        return saved.blob("model"), saved.blob("optimizer"), saved.steps()

    assert train("broken", 7)[2] == [4]
    assert train("broken", 10) == train("whole", 10)


def test_every_kind_of_tensor_comes_back(d, torch):
    grid = torch.arange(6.0).view(2, 3)
    tensors = {"t": grid.t(), "half": grid.bfloat16(), "mask": grid > 2, "one": grid[1, 1], "none": grid[:0]}
    saved, restored = d.checkpoints(), {}
    saved.restore(tensors)
    saved.save(0)
    saved.restore(restored)
    assert repr(restored) == repr(tensors)


def test_a_checkpoint_needs_all_ranks_of_one_run(d):
    (saved, _, _, first), (_, _, _, second) = trainer(d, 0, 2), trainer(d, 1, 2)
    first(1), first(2), second(1)
    assert saved.steps() == [1]
    (_, start, model, first), (_, _, _, second) = trainer(d, 0, 2), trainer(d, 1, 2)
    assert (start, model["w"].tolist()) == (2, [1, 1, 1])
    second(2)
    assert saved.steps() == [1]
    first(2, mark=20)
    assert (saved.load(model=model), model["w"][0]) == (2, 20)


def test_only_a_few_checkpoints_stay(d):
    (saved, _, model, first), (_, _, _, second) = trainer(d, 0, 2, keep=2), trainer(d, 1, 2, keep=2)
    for step in range(4):
        first(step), second(step)
    for step in range(4, 16):
        first(step)
    assert (saved.steps(), len(d.scan(".smpdc/checkpoints/main/staged/"))) == ([2, 3], 8 * 3)
    saved.roll_back(2)
    with pytest.raises(smpdc.StaleOwner):
        second(4)
    assert (saved.restore(model, {}), model["w"][0]) == (3, 2)


def test_a_replaced_trainer_saves_nothing(d, join):
    saved, _, _, zombie = trainer(d)
    trainer(join())
    with pytest.raises(smpdc.StaleOwner, match="restored elsewhere"):
        zombie(0)
    with pytest.raises(smpdc.StaleOwner), d.lead("trainer"), join().lead("trainer", takeover=True):
        saved.restore({})
    assert saved.steps() == []


def test_a_save_is_refused_if_only_the_optimizer_has_changed_under_it(d):
    saved, _, _, save = trainer(d)
    save(0)
    d.commit(put={f".smpdc/checkpoints/main/saved/{0:020}/0/optimizer": d.store(b"other")})
    with pytest.raises(smpdc.StaleOwner, match="optimizer"):
        save(1)
    assert saved.steps() == [0]


def test_a_save_outlasts_a_crash_between_its_blobs_and_its_commit(daemon, d, monkeypatch):
    saved, _, model, save = trainer(d)
    store, stored = _buffers.store, []

    async def store_and_crash(*arguments):
        stored.append(await store(*arguments))
        if len(stored) == 2:
            daemon.restart()
        return stored[-1]

    monkeypatch.setattr(_buffers, "store", store_and_crash)
    save(7)
    assert (saved.load(model=model), model["w"][0]) == (7, 7)


def test_mistakes_are_named(d):
    saved = d.checkpoints()
    with pytest.raises(smpdc.BadState, match="restore"):
        saved.save(0)
    with pytest.raises(smpdc.NotFound):
        saved.load(model={})
    with pytest.raises(TypeError, match="loader.*state_dict"):
        saved.restore({}, {}, iter([]))
    saved.restore({"deep": [object()]})
    with pytest.raises(TypeError, match="model: deep.0"):
        saved.save(0)
    saved.restore({})
    saved.save(5)
    with pytest.raises(smpdc.Invalid, match="must rise"):
        saved.save(5)
    with pytest.raises(smpdc.Invalid, match="optimizer"):
        saved.restore({}, {})
    with pytest.raises(smpdc.Invalid, match="1 ranks, not 2"):
        d.checkpoints(ranks=2).restore({})


def test_exiting_waits_for_the_last_save(d):
    saved = d.checkpoints()
    with pytest.raises(SystemExit), d.lead("trainer"):
        saved.restore({"w": numpy.ones(2**20)})
        saved.save(3)
        raise SystemExit
    assert saved.steps() == [3]
