from tilescout.version import DEPLOY_ONLY, full_install_message

if DEPLOY_ONLY:
    raise SystemExit(full_install_message("The command line"))

from tilescout.cli import main

main()
