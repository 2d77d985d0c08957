from benchmarks.workflows.cli import main

main()
