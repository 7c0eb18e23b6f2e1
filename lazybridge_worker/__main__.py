from lazybridge_worker.cli import main

main()
