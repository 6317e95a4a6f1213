"""Getting a trainer's weights to the fleet. torch is imported only when one of these is used."""
