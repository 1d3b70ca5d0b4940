"""What a network is trained or scored on."""
