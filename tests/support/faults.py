"""Faults to plant in the draft context. Each leaves the text right and costs only acceptance."""

from dataclasses import replace

from dflash.cache.paged import DraftContext, PagedCache
from dflash.models.target import Target


def send_padding_to_slot_zero(monkeypatch):
    """Padding rows read and write the draft context of slot 0."""

    def to_zero(context, slots):
        return slots.where(slots != len(context.ctx_len) - 1, 0)

    def view(self, batch, mask):
        return PagedCache.view(self, replace(batch, slots=to_zero(self, batch.slots)), mask)

    monkeypatch.setattr(DraftContext, "view", view)


def keep_the_last_context(monkeypatch):
    """A slot's draft context keeps its length when a new request takes the slot."""

    def start_clean(self, *arguments):
        """The fault reads storage that nothing has written, where chance could leave NaN."""
        PagedCache.__init__(self, *arguments)
        self.pool.zero_()

    def view(self, batch, mask):
        reach = self.table.shape[1] * self.layout.kernel_page_size
        self.ctx_len[batch.slots] = self.ctx_len[batch.slots].minimum(reach - batch.starts.diff())
        return PagedCache.view(self, replace(batch, max_keys=reach), mask)

    monkeypatch.setattr(DraftContext, "__init__", start_clean)
    monkeypatch.setattr(DraftContext, "reset", lambda self, slots, lengths: None)
    monkeypatch.setattr(DraftContext, "view", view)


def shift_the_taps(monkeypatch, by=-1):
    """The target hands over the outputs of the neighbouring layers, whatever the drafter's config says."""
    forward = Target.forward

    def shifted(self, tokens, positions, view, taps=(), wanted=None):
        return forward(self, tokens, positions, view, [(tap + by) % len(self.layers) for tap in taps], wanted)

    monkeypatch.setattr(Target, "forward", shifted)
