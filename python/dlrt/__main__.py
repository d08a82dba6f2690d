from dlrt._cli import main

raise SystemExit(main())
