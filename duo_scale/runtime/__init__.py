"""What a process knows of its surroundings: peers, devices, compiler and progress."""
