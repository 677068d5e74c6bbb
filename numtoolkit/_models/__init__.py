"""From a whole model to the part at fault: each is judged on the inputs that it really got."""
