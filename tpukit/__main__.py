from tpukit.cli import main

raise SystemExit(main())
