"""The Dataset type, its construction from columns, and its file readers."""
