"""Foreground models, which compute each label's value of a bundle of segments."""
