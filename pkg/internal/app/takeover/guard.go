package takeover

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

// guardName is the abstract Unix socket that the owner binds. Abstract names are scoped to a network namespace, so a
// failed bind reveals another daemon there even if it uses a different state directory.
const (
	guardName    = "@sluice"
	guardTimeout = 2 * time.Second
)

type otherDaemonError struct{ stateDir string }

func (e *otherDaemonError) Error() string {
	return "another daemon serves this network namespace from " + e.stateDir +
		" (to take over from it, share its --state-dir)"
}

// claimNamespace binds the guard. Any user may bind an abstract name, and could block sluice's start that way. So only
// a holder that runs as root is an error. With any other, it warns and returns no listener.
func claimNamespace(log *slog.Logger) (net.Listener, error) {
	address := &net.UnixAddr{Name: guardName, Net: "unix"}
	// A daemon that is dying may still hold the name after its lock is free.
	for deadline := time.Now().Add(guardTimeout); time.Now().Before(deadline); time.Sleep(pollInterval) {
		guard, err := net.ListenUnix("unix", address)
		if err == nil {
			return guard, nil
		}
		if !errors.Is(err, unix.EADDRINUSE) {
			return nil, fmt.Errorf("claim the network namespace: %w", err)
		}
		if err := askHolder(address); err != nil {
			return nil, err
		}
	}
	log.Warn("Another program holds sluice's abstract socket, so a second daemon in this network namespace would go "+
		"unnoticed", "socket", guardName)
	return nil, nil //nolint:nilnil // to carry on unguarded is no error
}

// askHolder returns an error if a live process of root's holds the guard.
func askHolder(address *net.UnixAddr) error {
	conn, err := net.DialUnix("unix", nil, address)
	if err != nil {
		return nil //nolint:nilerr // it has gone, or is no daemon
	}
	defer func() { _ = conn.Close() }()
	if !rootsock.PeerIsRoot(conn) {
		return nil
	}
	_ = conn.SetDeadline(time.Now().Add(guardTimeout))
	stateDir, err := io.ReadAll(io.LimitReader(conn, unix.PathMax))
	switch {
	case len(stateDir) > 0:
		return &otherDaemonError{fmt.Sprintf("the state directory %q", stateDir)}
	case errors.Is(err, os.ErrDeadlineExceeded):
		return &otherDaemonError{"another state directory"}
	}
	return nil
}

// announce tells root where the state directory is, until the guard is closed.
func announce(guard net.Listener, stateDir string) {
	for {
		conn, err := guard.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil {
			if peer, ok := conn.(*net.UnixConn); ok && rootsock.PeerIsRoot(peer) {
				_, _ = io.WriteString(conn, stateDir)
			}
			_ = conn.Close()
		}
		time.Sleep(pollInterval) // or a flood of connections, or EMFILE from Accept, would make this a busy loop
	}
}
