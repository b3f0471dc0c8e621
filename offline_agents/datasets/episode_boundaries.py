"""Distinguishes terminations from truncations. Ambiguity is an error, as it affects bounds."""

import dataclasses

import numpy as np

from offline_agents.errors import InputError

# This many terminations exactly at the time limit are unlikely to be real.
MIN_SUSPICIOUS_COUNT = 5
Flags = np.ndarray | None


def _count_episode_steps(ends: np.ndarray) -> np.ndarray:
    """Returns the 1-based position of each row within its episode."""
    row = np.arange(len(ends))
    return row - np.maximum.accumulate(np.where(np.append(True, ends[:-1]), row, 0)) + 1


@dataclasses.dataclass(frozen=True)
class EpisodeEndRules:
    """The options of `make_dataset` that resolve ambiguous episode ends."""

    time_limit: int | None = None
    at_time_limit: str | None = None
    endings: str | None = None

    def __post_init__(self) -> None:
        for name in ("at_time_limit", "endings"):
            if (value := getattr(self, name)) not in (None, "terminated", "truncated"):
                raise InputError(f"{name} is {value!r}. Use 'terminated' or 'truncated'.")
        if self.time_limit is not None and self.time_limit < 0:
            raise InputError(f"time_limit must be a number of steps, or 0; got {self.time_limit}.")

    def classify_ends(
        self, terminal: Flags, timeout: Flags, done: Flags, last: Flags, stops: Flags
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the disjoint [N] flags `terminated` and `truncated`.

        `done` marks ends of either type, `last` each episode's last logged row, and `stops` the
        rows at which the recording of one environment stopped, possibly within an episode.
        """
        flag_columns = [flags for flags in (done, last, terminal, timeout) if flags is not None]
        if not flag_columns:
            raise InputError("No column marks the episode ends. Add terminals and timeouts.")
        is_end = np.logical_or.reduce(flag_columns)
        is_stop = np.append(np.zeros_like(is_end[1:]) if stops is None else stops[:-1], True)
        length = _count_episode_steps(is_end | is_stop)
        if terminal is None:
            is_done = is_end & ~is_stop if done is None else done
            terminated = self._infer_from_lengths(is_done, timeout, length, is_stop)
            return terminated, (is_end | is_stop) & ~terminated

        # Unfinished episodes lack a terminal flag too, so not every such end is a timeout.
        is_candidate = length == length.max() if done is None else done
        is_timeout = is_end & ~terminal & is_candidate & ~is_stop
        if timeout is None and not is_timeout.any() and self.time_limit is None:
            if self.endings is None:
                raise InputError(
                    "There is no 'timeouts' column to distinguish truncations from terminations. "
                    "Set time_limit to the episodes' limit in steps, or to 0 if they had none."
                )
            terminal = terminal & (self.endings == "terminated")
        at_limit = np.zeros_like(is_end) if timeout is None else timeout
        at_limit = at_limit | (length % self.time_limit == 0) if self.time_limit else at_limit
        terminated = self._infer_from_flags(terminal, at_limit, length)
        return terminated, (is_end | is_stop | at_limit) & ~terminated

    def _infer_from_lengths(
        self, is_done: np.ndarray, timeout: Flags, length: np.ndarray, is_stop: np.ndarray
    ) -> np.ndarray:
        max_length_count = np.sum(is_done & (length == length.max())) * (length.max() > 1)
        is_plausible = max_length_count < MIN_SUSPICIOUS_COUNT
        if timeout is not None and ((timeout & ~is_stop).any() or is_plausible):
            terminated = is_done & ~timeout
        elif self.time_limit is not None:
            if 0 < self.time_limit < length.max():
                raise InputError(
                    f"time_limit is {self.time_limit}, but an episode has {length.max()} steps."
                )
            is_early = length != self.time_limit
            terminated = is_done & (is_early | (self.at_time_limit == "terminated"))
        elif self.endings:
            terminated = is_done & (self.endings == "terminated")
        else:
            raise InputError(
                "The data does not mark which episodes were truncated. Set time_limit to the "
                f"limit (the longest episode has {length.max()} steps) or to 0 if there was none, "
                "or set endings to 'truncated' or 'terminated' for all of them."
            )
        return terminated if timeout is None else terminated & ~timeout

    def _infer_from_flags(
        self, terminal: np.ndarray, at_limit: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        is_suspicious = at_limit.sum() >= MIN_SUSPICIOUS_COUNT and terminal[at_limit].all()
        if self.at_time_limit is None and is_suspicious and length.max() > 1:
            raise InputError(
                "Every episode that reaches the time limit is marked terminal, so 'terminals' may "
                "include timeouts. Set at_time_limit to 'truncated' if it does, else to "
                "'terminated'."
            )
        return terminal & ~at_limit if self.at_time_limit == "truncated" else terminal
