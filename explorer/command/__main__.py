from explorer.command import main

raise SystemExit(main())
