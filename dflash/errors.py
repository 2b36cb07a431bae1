"""The errors that a caller can cause and repair."""


class DFlashError(Exception):
    """A fault in the caller's input. The message names the cause."""


class OptionError(DFlashError, ValueError):
    """An option has a bad value, or cannot be honoured."""


class NoDrafterError(OptionError):
    """`draft="auto"` knows no drafter for the target."""

    def __init__(self, message: str, lists_mtp_head: bool = False) -> None:
        super().__init__(message)
        self.lists_mtp_head = lists_mtp_head  # in the target's config


class PromptError(DFlashError, ValueError):
    """A prompt or a conversation cannot be run."""


class CheckpointError(DFlashError):
    """A target or a drafter is missing, damaged, unsupported, or does not fit the other."""


class RankError(DFlashError):
    """Under `torchrun`: the ranks' calls disagree, or another rank has failed, ended or stopped answering."""


class InternalError(DFlashError):
    """The engine failed on a request that was sound, as when the device runs out of memory."""
