"""Where the command starts. It imports nothing slow until Ctrl-C is taken care of."""

import os


def main() -> None:
    try:
        import signal

        # There is nothing to clean up yet, so the signal may simply end the process.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    from vitexport.redaction import wipe_passwords

    wipe_passwords()
    from vitexport.cli import app

    app.main()


if __name__ == "__main__":
    main()
