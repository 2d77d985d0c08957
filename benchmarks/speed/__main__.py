from benchmarks.speed.cli import main

raise SystemExit(main())
