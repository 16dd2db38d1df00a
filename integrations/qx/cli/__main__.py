from qx.cli import main

raise SystemExit(main())
