"""What a replay gets back: values, arguments and exceptions."""

import collections
import dataclasses
import datetime
import enum
import math
import uuid
import zoneinfo

import msgspec
import pydantic
import pytest
from conftest import python, shell, usage
from workflow_helpers import Box, Person, cut_short, interrupt

import smpdc
import smpdc.aio


class Colour(enum.StrEnum):
    RED = "red"


class Model(pydantic.BaseModel):
    raw: bytes
    more: dict


class Pair(msgspec.Struct):
    left: object


class Price(msgspec.Struct):
    cents: int

    def __post_init__(self):
        self.cents *= 100


VALUES = [
    {"z": (1, [2.0, b"\xff"]), "a": {3: {4}, (5,): None}},
    [
        uuid.UUID(int=1),
        datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        math.inf,
        2**80,
    ],
    Box(Model(raw=b"\0\xff", more={"pair": Pair(Colour.RED)})),
    collections.namedtuple("Point", "x y")(1, datetime.timedelta(3)),
    "é" * (3 << 20),
]


def test_values_of_any_size_have_the_same_types_in_a_replay(d, daemon):
    seen, blob = [], d.store(b"weights")

    def flow(run, given):
        seen.append([given, *(run.step(lambda at: VALUES[at], at) for at in range(len(VALUES)))])
        interrupt() if len(seen) == 1 else None
        return [*seen[-1], run.step(lambda: [blob])]

    cut_short(d, flow, VALUES)
    daemon.restart()
    blob = d.store(b"weights")
    result = d.run("flow", VALUES, id="r")
    assert [repr(each) for each in seen] == [repr([VALUES, *VALUES])] * 2 and result == d.handle("r").result()
    assert usage(d)["memory_bytes"] < 1 << 20 and usage(d)["blobs"] == 4
    assert shell(daemon, "runs", "show", "test", "r", "--json")["steps"][4]["result"] == VALUES[4]


def test_a_class_that_the_program_lacks_stops_the_run_and_is_never_imported(d, daemon):
    source = """
        import dataclasses
        d = smpdc.open("test")
        if sys.argv[1] == "first":
            Secret = dataclasses.make_dataclass("Secret", ["x"])
        d.run(d.workflow(lambda run: (run.step(lambda: Secret(1)), sys.exit(sys.argv[1])), name="flow"), id="r")
    """
    for turn, words in [("first", "first"), ("second", "has not defined"), ("first", "first")]:
        with python(daemon, source, turn) as worker:
            assert words in worker.stderr.read().splitlines()[-1]


def test_an_instance_comes_back_as_it_was_and_is_not_made_anew(d):
    person, box = Person(title="Ada", job="Dr"), dataclasses.make_dataclass("Plain", ["x"])(1)
    person._visits, box.more = 5, 2
    values = [Price(1), person, Person(title="", job="", home="https://a.example"), box]
    values += [collections.Counter("aab"), collections.defaultdict(list, a=[1])]
    again = d.run(d.workflow(lambda run: run.step(lambda: values), name="flow"))
    assert repr(again) == repr(values) and (again[1]._visits, again[3].more) == (5, 2)
    assert again[1].model_dump(exclude_unset=True) == {"name": "Ada", "title": "Dr"}


def test_a_validation_error_and_a_group_can_be_caught_by_their_classes(d):
    def fail():
        raise ExceptionGroup("both", [KeyError(1), OSError("gone")])

    @d.workflow
    def flow(run):
        with pytest.raises(pydantic.ValidationError) as invalid:
            run.step(Person, title=1, job="")
        with pytest.raises(ExceptionGroup) as group:
            run.step(fail)
        return invalid.value.errors()[0]["loc"], repr(group.value.exceptions)

    assert d.run(flow) == (("title",), "(KeyError(1), OSError('gone'))")


def test_arguments_count_by_their_content_and_class_in_any_process(d, daemon, monkeypatch):
    source = 'd = smpdc.open("test"); d.run(d.workflow(lambda run, *_: 1, name="flow"), {1: "a"}, set("wxyz"), id="r")'
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        with python(daemon, source) as program:
            assert program.wait() == 0, program.stderr.read()
    for id, (first, second) in enumerate([({(0, 0): 1}, {(5, 7): 1}), (Box(1), Pair(1)), (2**80, 2**81)]):
        d.start("flow", first, id=str(id))
        with pytest.raises(smpdc.KeyUsed):
            d.start("flow", second, id=str(id))
