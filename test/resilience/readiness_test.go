package resilience

import (
	"bufio"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestAProbeThatSpansATakeoverFindsTheNodeReady(t *testing.T) {
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t)
	// On a slow machine a takeover may outlast the server's patience with a request.
	for range 5 {
		conn, err := s.Node1.DialContext(t.Context(), "tcp", strings.TrimPrefix(lab.HealthURL, "http://"))
		lab.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = io.WriteString(conn, "GET /readyz HTTP/1.0\r\n")
		lab.Must(t, err)

		next := s.Node1.LaunchSluice(t)
		next.AwaitLog(t, "msg=serving")
		daemon.AwaitLog(t, "a later daemon serves this node")
		daemon = next

		_, _ = io.WriteString(conn, "\r\n") // the read tells of a failure
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			continue
		}
		lab.Must(t, response.Body.Close())
		if response.StatusCode != http.StatusOK {
			t.Errorf("the replaced daemon answers %s", response.Status)
		}
		return
	}
	t.Error("no probe got an answer")
}
