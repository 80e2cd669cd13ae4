"""What each kind of layer needs in a shadow."""
