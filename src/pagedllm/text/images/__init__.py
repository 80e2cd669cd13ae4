"""From the images of a prompt, as the user gives them, to the output of the model's processor."""
