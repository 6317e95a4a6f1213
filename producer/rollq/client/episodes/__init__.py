"""An agent's calls as the turns of an episode. `Episode.chat` and the gateway share all of this."""
