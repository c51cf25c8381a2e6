"""Whether one more drafted token repays the wider step that it makes."""

_FIRST_SLOPE = 0.16
_FIRST_STEPS = 3
_WEIGHT = 0.2  # of the latest step, in each running mean


class StepCost:
    """A step of n rows takes about 1 + slope * (n - 1) times as long as a step of one."""

    def __init__(self) -> None:
        self.slope = _FIRST_SLOPE
        self.one = self.last = 0.0  # seconds
        self._timed = 0  # steps of one row

    @property
    def settled(self) -> bool:
        """Whether `one` rests on enough steps that it cannot be a single stall."""
        return self._timed >= _FIRST_STEPS

    def record(self, rows: int, seconds: float) -> None:
        """Noise only ever adds time, so a quicker step is believed sooner than a slower one."""
        self.last = seconds
        if rows == 1 and not self.settled:
            self.one, self._timed = min(self.one or seconds, seconds), self._timed + 1
        elif rows == 1:
            weight = 2 * _WEIGHT if seconds < self.one else _WEIGHT
            self.one += (min(seconds, 2 * self.one) - self.one) * weight
        elif self.one:
            slope = min(max((seconds / self.one - 1) / (rows - 1), 0.02), 0.5)
            self.slope += (slope - self.slope) * _WEIGHT * min(1, rows / 8)
        else:  # with a good drafter, there may never be a step of one
            self.one = seconds / (1 + self.slope * (rows - 1))


class Price:
    """One step's account. The fuller the step, the likelier a draft must be to be worth a row."""

    def __init__(self, cost: StepCost, rows: int) -> None:
        self.seconds = cost.one  # of a step of one row; 0 until one has been timed
        self._slope = cost.slope
        self._tokens = float(rows)
        self._cost = 1 + cost.slope * (rows - 1)

    def worth(self, chance: float, extra: float = 0) -> bool:
        """`chance` is that the token is used, and `extra` the cost of guessing it, in steps."""
        return chance > (self._slope + extra) * self._tokens / self._cost

    def buy(self, chance: float, rows: float = 1) -> bool:
        """`rows` counts those that a wrong guess would make the next step evaluate again."""
        if bought := self.worth(chance, self._slope * (rows - 1)):
            self._tokens += chance
            self._cost += self._slope * rows
        return bought

    def spend(self, steps: float) -> None:
        self._cost += steps
