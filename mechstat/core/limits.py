"""The size past which a request is refused before anything is allocated."""

from mechstat.core.errors import require

#: The most numbers that one episode, with its latents, may hold.
MAX_EPISODE_SIZE = 2**20
#: The most parameters that a model built here may have.
MAX_PARAMETERS = 2**29


def limit_episode_size(task: object, size: float, remedy: str) -> None:
    require(
        size <= MAX_EPISODE_SIZE,
        f"One episode of {task} would hold more than the limit of {MAX_EPISODE_SIZE:,} numbers. {remedy}",
    )
