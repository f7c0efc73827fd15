"""The profiler's keys of the `training:` section."""

from trainkit.config.section import Count, Section, option


class ProfileConfig(Section):
    """What is timed. None of it changes the updates."""

    profile: bool = option(False, "At the end, show where the time went, and write `profile.json`.")
    profile_layers: bool = option(False, "As `profile`, with each block's forward and backward time.")
    profile_trace_steps: Count = option(0, "Save a Chrome trace of this many steps, after the first.")
    profile_interval: Count = option(0, "Steps between rows of each rank's phase times. 0 writes none.")

    @property
    def sums_profile_up(self) -> bool:
        return self.profile or self.profile_layers

    @property
    def is_timed(self) -> bool:
        return self.sums_profile_up or bool(self.profile_trace_steps or self.profile_interval)
