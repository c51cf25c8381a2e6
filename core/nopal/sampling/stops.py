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
        self.stop: str | None = None  # the one that was found

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        if self.stop:
            return ""
        text = self._held + text
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            (_, at, self.stop), self._held = min(found), ""
            return text[:at]
        for at, character in enumerate(text):
            if character in self._initials and any(s.startswith(text[at:]) for s in self._stops):
                self._held = text[at:]
                return text[:at]
        self._held = ""
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
