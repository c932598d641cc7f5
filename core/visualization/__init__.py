"""Previews and plots of scans and boxes."""
