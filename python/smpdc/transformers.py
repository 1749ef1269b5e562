"""Checkpoints for Hugging Face's Trainer: `Trainer(…, callbacks=[smpdc.transformers.Callback(d)]).train()`."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path
from typing import Any, Unpack

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from ._blocking import Checkpoints, Domain
from ._checkpoints import Options, Restoration
from ._checkpoints.parts import GlobalGenerators, Parts
from ._checkpoints.reading import Checkpoint
from ._errors import BadState, Invalid

__all__ = ["Callback"]

_PARTS = ["model", "optimizer", "scheduler", "scaler", "trainer", "rng"]
# What makes a logged loss the mean since the last one, in the versions that keep it on the Trainer.
_TALLIES = ("_tr_loss", "_globalstep_last_logged", "_total_loss_scalar")


class _Generators(GlobalGenerators):
    """They are set only when the Trainer has skipped to its batch."""

    def __init__(self) -> None:
        super().__init__({})
        self._restored: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state

    def apply(self, *_: object) -> None:
        if self._restored is not None:
            super().load_state_dict(self._restored)


class Callback(TrainerCallback):  # type: ignore[misc]
    """Makes `train()` go on from the latest checkpoint, and save where the Trainer would have written a folder.

    The Trainer's own `save_strategy`, `save_steps`, `save_total_limit` and `load_best_model_at_end` apply.
    `options` are those of `Domain.checkpoints`.
    """

    def __init__(self, domain: Domain, name: str = "main", **options: Unpack[Options]) -> None:
        self._domain = domain
        self._name = name
        self._options = options
        self._trainer: Any = None
        self._restoration: Restoration | None = None
        self._generators = _Generators()
        # The Trainer's own state. On another number of ranks, each goes on from that of rank 0.
        self._state: dict[str, Any] = {}
        self.checkpoints: Checkpoints

    def on_init_end(self, *_: object, **__: object) -> None:
        # No event brings the Trainer, and only it can skip the batches that are done.
        frames = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
        self.attach(next(it for it in frames if isinstance(it, Trainer)))

    def attach(self, trainer: Any) -> None:
        """For a callback that was added to a Trainer after that was made."""
        if trainer.is_deepspeed_enabled:
            raise Invalid("DeepSpeed keeps its state to itself, so smpdc cannot checkpoint it")
        self._trainer, train = trainer, trainer.train
        trainer._save_checkpoint = self._save

        def resume(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            folder = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
            if (found := self._open()) is None:
                return train(folder, *args, **kwargs)
            loaders: dict[str, Any] = dict.fromkeys(
                ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"), _nothing
            )
            loaders["_load_rng_state"] = self._generators.apply
            Parts({"trainer": self._state}).load(
                {"trainer": found.source(0, "trainer")} if "trainer" in found.parts else {}
            )
            vars(trainer).update(loaders)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "trainer_state.json").write_text(
                        self._state.get("state", "{}"), encoding="utf-8"
                    )
                    return train(folder, *args, **kwargs)
            finally:
                for name in loaders:
                    delattr(trainer, name)

        trainer.train = resume

    def _open(self) -> Checkpoint | None:
        args, options = self._trainer.args, self._options.copy()
        if args.save_total_limit:
            options.setdefault("keep", args.save_total_limit)
        if args.load_best_model_at_end:
            options.update(
                {"keep_best": 1, "metric": "best", "mode": "max" if args.greater_is_better else "min"}
            )
        options.setdefault("per_rank", "reset")
        self.checkpoints = self._domain.checkpoints(self._name, **options)
        self._generators, self._state = _Generators(), {}
        self._restoration = Restoration(self.checkpoints._core, _PARTS)
        return self._restoration.found

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: object) -> None:
        trainer, restoration = self._trainer, self._restoration
        if restoration is None:
            raise BadState("pass the callback to Trainer(callbacks=…), or call its attach(trainer) too")
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        things = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        things |= {"scaler": trainer.accelerator.scaler, "trainer": self._state, "rng": self._generators}
        restoration.finish(things)
        for name, value in self._state.get("tallies", {}).items():
            held: Any = getattr(trainer, name, None)
            setattr(trainer, name, held.fill_(value) if hasattr(held, "fill_") else value)
        if state.global_step >= state.max_steps > 0:
            trainer._run_epoch = _nothing

    def _save(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        trainer.store_flos()
        state = trainer.state
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(callback, ExportableState):
                state.stateful_callbacks[type(callback).__name__] = callback.state()
        tallies = {name: getattr(trainer, name) for name in _TALLIES if hasattr(trainer, name)}
        self._state["state"] = json.dumps(dataclasses.asdict(state))
        self._state["tallies"] = {
            name: it.item() if hasattr(it, "item") else it for name, it in tallies.items()
        }
        is_best = getattr(state, "best_global_step", None) == state.global_step
        self.checkpoints.save(state.global_step, metrics={"best": state.best_metric} if is_best else None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        vars(self._trainer).pop("_run_epoch", None)
        self.checkpoints.wait()
        self._trainer.accelerator.wait_for_everyone()
        if args.load_best_model_at_end and any("best" in it for it in self.checkpoints.metrics().values()):
            self.checkpoints.load(self.checkpoints.best(), model=self._trainer.model)


def _nothing(*_: object, **__: object) -> None:
    pass
