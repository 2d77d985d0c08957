"""Takes the noise out of the host's measured times.

Between two entries the virtual devices do their own work, other threads run, and so do other processes. All
of them empty the processor's caches, so that the same code takes one to ten times as long from call to call.
"""

from collections import defaultdict

_CONTEXT = 3  # so many entries on each side tell one place in the program from another
_FEWEST = 8  # what comes less often keeps its measured time
_QUANTILE = 0.1


def steadied(log):
    """The log in which each piece of the host's work that repeats takes the lower decile of its times."""
    threads, places = defaultdict(list), defaultdict(list)
    for index, entry in enumerate(log):
        threads[entry.thread].append(index)
    for indices in threads.values():
        names = tuple(log[i].what if log[i].kind == "op" else log[i].kind for i in indices)
        for position, index in enumerate(indices):
            places[
                names[max(0, position - _CONTEXT) : position], names[position : position + _CONTEXT]
            ].append(index)
    result = list(log)
    for indices in places.values():
        if len(indices) >= _FEWEST:
            time = sorted(log[index].host for index in indices)[int(_QUANTILE * len(indices))]
            for index in indices:
                result[index] = log[index]._replace(host=time)
    return result
