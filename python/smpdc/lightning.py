"""Checkpoints for Lightning.

io = smpdc.lightning.CheckpointIO(d)
trainer = lightning.Trainer(plugins=[io])
trainer.fit(model, loader, ckpt_path=io.resume(trainer))
"""

import collections
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

import lightning.pytorch
import torch.distributed
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.seed import isolate_rng

from ._blocking import Domain
from ._checkpoints import Options, Restoration
from ._checkpoints.parts import GlobalGenerators
from ._errors import NotFound
from ._transport.threads import run
from ._values import decode, encode

__all__ = ["CheckpointIO"]

_LATEST = "smpdc-latest"
_STUB = b'{"smpdc": '
_GENERATORS = GlobalGenerators({})


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """Saves in the background where Lightning would have written a file. Its `ModelCheckpoint` says when, and what stays.

    A file that names the checkpoint appears at each path once that is durable. `options` are those of `Domain.checkpoints`.
    """

    def __init__(self, domain: Domain, name: str = "main", **options: Unpack[Options]) -> None:
        self._domain = domain
        self._name = name
        self._key = f".smpdc/checkpoint-paths/{name}"
        # Lightning gathers the state on rank 0.
        options = {"keep": None, **options, "rank": 0, "ranks": 1}
        self.checkpoints = domain.checkpoints(name, **options)
        self._parts: dict[str, dict[str, Any]] = {"model": {}, "state": {}}
        self._next_step: int | None = None
        self._last_moment: object = None
        # By path, the step that it is to name once the last save is durable. None removes it.
        self._changes: dict[str, int | None] = {}

    def resume(self, trainer: Any) -> str | None:
        """For `ckpt_path`: the latest checkpoint, if there is one. It also makes the trainer keep its place in the data."""
        if not any(isinstance(callback, _Place) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _Place())
        if int(os.environ.get("LOCAL_RANK", "0")) == 0 and trainer.is_global_zero:
            self._join()
        elif self.checkpoints._core._remote is not None:
            return _LATEST if self.checkpoints.steps() or self.checkpoints._core._remote.indexes({}) else None
        return _LATEST if self.checkpoints.steps() else None

    def _join(self) -> int:
        if self._next_step is None:
            restoration = Restoration(self.checkpoints._core, list(self._parts))
            found = restoration.found
            restoration.finish({**self._parts, "rng": None}, load=False)
            self._next_step = 0 if found is None else found.step + 1
        return self._next_step

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        step, moment = (
            self._join(),
            (checkpoint.get("global_step"), repr(checkpoint.get("loops")), checkpoint.keys()),
        )
        # As with `save_last`, which names the same state again.
        if moment != self._last_moment or "loops" not in checkpoint or not self._changes:
            self._settle()
            state = {key: _plain(it) if "hyper_parameters" in key else it for key, it in checkpoint.items()}
            self._parts["model"].update(state.pop("state_dict", {}))
            self._parts["state"].update(
                state, smpdc_versions=getattr(checkpoint.get("state_dict"), "_metadata", None)
            )
            try:
                self.checkpoints.save(step := max(step, checkpoint.get("global_step", 0)))
            finally:
                for part in self._parts.values():
                    part.clear()
            self._next_step, self._last_moment = step + 1, moment
        self._changes[os.path.abspath(path)] = self._join() - 1

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._settle()
        if (step := _step_at(path)) is None and str(path) != _LATEST:
            loaded: dict[str, Any] = super().load_checkpoint(path, lambda storage, _: storage, weights_only)
            return loaded
        model, state = collections.OrderedDict[str, Any](), dict[str, Any]()
        self.checkpoints.load(step, model=model, state=state)
        if (versions := state.pop("smpdc_versions", None)) is not None:
            model._metadata = versions  # type: ignore[attr-defined]
        return {**state, "state_dict": model}

    def remove_checkpoint(self, path: Any) -> None:
        self._changes[os.path.abspath(path)] = None

    def teardown(self) -> None:
        self._settle()

    def _settle(self) -> None:
        """Nothing is removed until what replaces it is durable."""
        if not self._changes:
            return
        core, (changes, self._changes) = self._domain._core, (self._changes, {})
        run(self.checkpoints._core._outlast(self.checkpoints._core.wait))
        steps = self.checkpoints.steps()
        if not {step for step in changes.values() if step is not None} <= set(steps):
            return
        stored = run(core._session.ask("state.get", keys=[self._key]))["entries"][0]["value"]
        paths = {path: step for path, step in ((decode(stored) or {}) | changes).items() if step in steps}
        write = {"key": self._key, "value": encode(paths)}
        run(core._session.propose(core._fence(), None, {"writes": [write]}))
        for path, step in changes.items():
            if step is None:
                Path(path).unlink(missing_ok=True)
            else:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(f"{path}.partial").write_text(
                    json.dumps({"smpdc": self._name, "step": step}), encoding="utf-8"
                )
                os.replace(f"{path}.partial", path)
        for step in set(steps[:-1]) - set(paths.values()):
            with suppress(NotFound):
                self.checkpoints.delete(step)


def _step_at(path: Any) -> int | None:
    with suppress(OSError), open(path, "rb") as file:
        if file.read(len(_STUB)) == _STUB:
            return int(json.loads(_STUB + file.read())["step"])
    return None


def _plain(value: Any) -> Any:
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


class _Place(lightning.pytorch.Callback):  # type: ignore[misc]
    """Lightning saves neither the random generators nor a plain loader's place. This draws an epoch's order again, and skips."""

    def __init__(self) -> None:
        self._at_epoch_start: dict[str, Any] | None = None
        self._restored: list[Any] = []
        self._before_validation: dict[str, Any] | None = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        own = {"epoch": self._at_epoch_start, "now": _GENERATORS.state_dict()}
        checkpoint["smpdc_generators"] = everyone = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(everyone, own)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint.get("smpdc_generators", [])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        restored, self._restored = self._restored, []
        if len(restored) != trainer.world_size:
            return
        own, loop = restored[trainer.global_rank], trainer.fit_loop
        done = loop.epoch_loop.batch_progress.current.ready
        loaders = loop._combined_loader.flattened
        is_within = own["epoch"] is not None and 0 < done < trainer.num_training_batches
        for sampler in (getattr(it, name, None) for it in loaders for name in ("sampler", "batch_sampler")):
            getattr(getattr(sampler, "sampler", sampler), "set_epoch", int)(trainer.current_epoch)
        if is_within and not all(hasattr(loader, "load_state_dict") for loader in loaders):
            _GENERATORS.load_state_dict(own["epoch"])
            fetcher = iter(loop._data_fetcher)
            for _ in range(done):
                next(fetcher)
            fetcher.fetched -= done
        self._at_epoch_start = own["epoch"]
        _GENERATORS.load_state_dict(own["now"])
        # In skipping a validation, Lightning makes its iterator, which draws a seed.
        validation = loop.epoch_loop.val_loop
        validation.increment_progress_to_evaluation_end = isolate_rng()(
            validation.increment_progress_to_evaluation_end
        )
        # After an epoch's last batch, Lightning begins the next epoch without saying so.
        if loop.restarted_mid_epoch and done >= trainer.num_training_batches:
            self.on_train_epoch_start(trainer, module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._at_epoch_start, loop = _GENERATORS.state_dict(), trainer.fit_loop
        epoch = loop.epoch_loop
        # It may go through a finished epoch once more, with no batches.
        is_finished = epoch.batch_progress.current.ready >= trainer.num_training_batches
        if epoch.restarting and is_finished and not epoch.restarted_on_train_batch_end:
            return
        # Lightning has drawn this epoch's order already, at a moment that a resumed run does not repeat.
        if trainer.current_epoch == 0 or loop.is_resuming or epoch.restarting:
            iter(loop._data_fetcher)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        self._before_validation = _GENERATORS.state_dict() if trainer.enable_validation else None

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        """A resumed run may skip this validation, so training must not depend on what it drew."""
        before, self._before_validation = self._before_validation, None
        if before is not None:
            _GENERATORS.load_state_dict(before)
