"""What a user of verl brings: a reward and a tool."""

import re

from verl.tools.function_tool import function_tool


def compute_score(solution_str, ground_truth, **_):
    return min(len(re.findall(ground_truth, solution_str)) / 8, 1.0)


@function_tool
def weather(city: str) -> str:
    """Look up the weather.

    Args:
        city: The city's name.
    """
    return f"It rains in {city}."
