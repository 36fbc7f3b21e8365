from tracediff._cli import main

main()
