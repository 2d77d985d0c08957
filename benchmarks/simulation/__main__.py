from benchmarks.simulation.cli import main

main()
