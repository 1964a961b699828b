"""Hooks around `fork`, for modules that a trainer on Windows imports too."""

import os
from collections.abc import Callable

register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)
