"""Tell a worker whether the search's invitation stands, on a network disk that cannot be fully trusted.

A killed search leaves its invitation behind. Its lock shows that the search is alive, but some disks keep locks local
to each host, or fail to give one. So where no lock is seen, the watch asks whether the search's Ray is listening.
"""

import socket

from tunekit.store.folder import SearchFolder
from tunekit.store.invitation import Invitation, is_invitation_locked, read_invitation
from tunekit.system.clock import Deadline

_SECONDS_BETWEEN_CALLS = 1.0
_SECONDS_FOR_A_CALL = 2.0
_LONGEST_DISK_FAILURE = 120.0


class InvitationWatch:
    def __init__(self, folder: SearchFolder, launch: str = "") -> None:
        """For a worker with the name of a `launch`, an invitation stands only while that launch has its permit."""
        self.obstacle = ""
        """Why the last look has found no search, if that was due to the disk or the network."""
        self.is_dismissed = False
        """Whether the last look has shown that the search no longer wants this launched worker."""
        self._folder, self._launch = folder, launch
        self._next_call = Deadline(0.0)
        self._patience = Deadline(_LONGEST_DISK_FAILURE)

    def find(self) -> Invitation | None:
        """Return the invitation of a search that is known to be alive."""
        try:
            invitation = self._read()
            if invitation and not is_invitation_locked(self._folder):
                if not self._next_call.passed:
                    return None
                self._call(invitation)
        except OSError as error:
            self.obstacle = str(error)
            # The search has been killed, and a resume launches workers of its own.
            self.is_dismissed = bool(self._launch) and isinstance(error, ConnectionRefusedError)
            return None
        self.obstacle = ""
        return invitation

    def still_stands(self, invitation: Invitation) -> bool:
        """Tell whether a worker that has taken this invitation should stay.

        An error such as ESTALE, or a call without an answer, is no news of the search. Only one that lasts counts.
        """
        try:
            if self._read() != invitation:
                return False
            if not is_invitation_locked(self._folder):
                if not self._next_call.passed:
                    return True
                self._call(invitation)
        except ConnectionRefusedError:
            return False
        except OSError:
            return not self._patience.passed
        self._patience = Deadline(_LONGEST_DISK_FAILURE)
        return True

    def _read(self) -> Invitation | None:
        """Return the invitation that lies in the folder, unless this worker has been dismissed."""
        if self._launch:
            self._folder.path.stat()  # A folder that is not mounted here must not be taken for a dismissal.
            self.is_dismissed = not self._has_a_permit()
        return None if self.is_dismissed else read_invitation(self._folder)

    def _has_a_permit(self) -> bool:
        """Raise if the disk fails. Newer Pythons' `Path.exists` would take ESTALE for a missing file."""
        try:
            self._folder.permit(self._launch).stat()
        except FileNotFoundError:
            return False
        return True

    def _call(self, invitation: Invitation) -> None:
        """Raise `OSError` unless something listens at the invitation's address."""
        self._next_call = Deadline(_SECONDS_BETWEEN_CALLS)
        host, _, port = invitation.address.rpartition(":")
        try:
            socket.create_connection((host, int(port)), timeout=_SECONDS_FOR_A_CALL).close()
        except OSError as error:
            raise type(error)(f"{invitation.address} does not answer: {error}") from None
