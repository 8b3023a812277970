package resilience

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

func controlSocket(node *lab.Node) string { return filepath.Join(node.StateDir, "admin.sock") }

func runTool(t *testing.T, node *lab.Node, args ...string) error {
	if result := node.CLI(t, args...); result.Code != 0 {
		return fmt.Errorf("sluice %v: %v", args, result)
	}
	return nil
}

func TestTheToolsWorkThroughTakeovers(t *testing.T) {
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t)
	operators := newLoad(t)
	// A tool takes too long to start to hit every gap.
	operators.repeat("the control socket", time.Millisecond, func(uint64) error {
		conn, err := new(net.Dialer).DialContext(t.Context(), "unix", controlSocket(s.Node1))
		if err != nil {
			return err
		}
		return conn.Close()
	})
	operators.repeat("status", time.Millisecond, func(uint64) error { return runTool(t, s.Node1, "status") })
	others := [][]string{
		{"services"}, {"flows"}, {"flows", "--lost"}, {"doctor"}, {"explain", s.web.ClusterIP(lab.IPv4).String()},
	}
	operators.repeat("the other tools", time.Millisecond, func(round uint64) error {
		return runTool(t, s.Node1, others[round%uint64(len(others))]...)
	})
	for i := range 8 {
		daemon = takeOver(t, daemon, fmt.Sprint("--max-flows=", 65536<<(i/2%2)))
	}
	operators.stop()
}

func TestATakeoverRestoresADeletedControlSocket(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	old := s.Node1.StartSluice(t)
	lab.Must(t, os.Remove(controlSocket(s.Node1)))
	takeOver(t, old)
	lab.Must(t, runTool(t, s.Node1, "status"))
}
