"""What makes a model's training pass random: dropout of any kind, and NEFTune."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch import nn

from arrowfeed.core.compat import replaced

NEFTUNE = "neftune_noise_alpha"
_WORDS = ("dropout", "pdrop", "layerdrop", "jitter")


class Noise:
    def __init__(self, layers: nn.Module, embeddings: nn.Module) -> None:
        self._embeddings = embeddings
        self._amounts: list[tuple[nn.Module, str]] = []
        self._names: list[str] = []
        for name, module in layers.named_modules():
            if isinstance(module, nn.Dropout) and module.p > 0:
                self._amounts.append((module, "p"))
                self._names.append("lora_dropout" if "lora" in name else "dropout")
            for setting, value in vars(module).items():
                if isinstance(value, int | float) and value > 0 and any(word in setting for word in _WORDS):
                    self._amounts.append((module, setting))
                    self._names.append(setting)

    @property
    def setting(self) -> str | None:
        """Return the name of a setting that makes noise, or None. NEFTune shows only while the trainer trains."""
        if getattr(self._embeddings, NEFTUNE, None):
            return NEFTUNE
        return self._names[0] if self._names else None

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """Take the noise away, but leave the model in training mode, in which some layers do more."""
        with ExitStack() as patches:
            patches.enter_context(self._neftune_times(0))
            for module, amount in self._amounts:
                patches.enter_context(replaced(module, amount, 0.0))
            yield

    def as_for_rows_of(self, width: int, folded_tokens: int) -> AbstractContextManager[None]:
        """NEFTune divides its noise by the root of the row's length, and a folded row is longer."""
        return self._neftune_times((folded_tokens / width) ** 0.5)

    def _neftune_times(self, factor: float) -> AbstractContextManager[None]:
        alpha = getattr(self._embeddings, NEFTUNE, None)
        return replaced(self._embeddings, NEFTUNE, alpha * factor) if alpha else nullcontext()
