"""Settings. They are read when a graph is compiled, and are part of Inductor's cache key."""

import os

takeover: bool = os.environ.get("INDUCTOR_FP8_TAKEOVER", "1").lower() not in ("0", "false", "off", "no")
"""Replace torch's own FP8 matmuls in compiled graphs, where ours were timed faster."""

takeover_everywhere: bool = os.environ.get("INDUCTOR_FP8_TAKEOVER", "").lower() == "everywhere"
"""Replace them on every CUDA GPU and at every size, timed or not. Has no effect while `takeover` is off."""
