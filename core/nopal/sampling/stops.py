"""Cut streaming text at a stop string."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text on, holding back only what may yet become a stop string.

    The stop that is completed first wins, so the result does not depend on how the text is split.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        if self.stopped:
            return ""
        text = self._held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        for at, character in enumerate(text):
            if character in self._initials and any(s.startswith(text[at:]) for s in self._stops):
                self._held = text[at:]
                return text[:at]
        self._held = ""
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
