import dataclasses

import pydantic
import pytest
from conftest import shell


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    anything: object


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(alias="title")
    title: str = pydantic.Field(alias="job")
    home: pydantic.HttpUrl | None = None
    _visits: int = 0


def double(number):
    return 2 * number


def statuses(daemon):
    return {run["id"]: run["status"] for run in shell(daemon, "runs", "list", "test", "--json")["runs"]}


def interrupt():
    raise KeyboardInterrupt


def cut_short(d, function, *args, id="r"):
    with pytest.raises(KeyboardInterrupt):
        d.run(d.workflow(function, name="flow"), *args, id=id)
