"""Each command's presets.

A module defines `PRESETS`; `get_config(name)`, which returns a preset as a locked `ConfigDict`; and
`check_config(config)`, which raises `InputError` for an invalid field. The first preset holds the
defaults, which a user's config file overrides.
"""
