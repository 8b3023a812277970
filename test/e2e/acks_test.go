package e2e

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// Each exchange waits on an acknowledgement that the relay hoped to send with data: under
// Nagle's algorithm a request's second byte does, and so does a server that speaks first.
func TestNoPeerWaitsOutADeferredAck(t *testing.T) {
	t.Parallel()
	const rounds = 20
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	requestSizes := make(chan int, 1)
	service := l.Service("talk", l.Node1.AddPod(t, "server").Handle(t, 8080, func(conn *net.TCPConn) {
		if _, err := io.ReadFull(conn, make([]byte, <-requestSizes)); err == nil {
			_, _ = io.WriteString(conn, "answer")
		}
	}))
	l.Apply(t, service)
	l.Node1.StartSluice(t, "--handoff=false")

	exchange := func(requestSize int) {
		requestSizes <- requestSize
		conn, err := client.DialContext(t.Context(), "tcp", service.ClusterIP(lab.IPv4).String())
		lab.Must(t, err)
		defer conn.Close()
		lab.Must(t, errors.Join(conn.SetDeadline(time.Now().Add(lab.Patience)), conn.(*net.TCPConn).SetNoDelay(false)))
		for range requestSize {
			_, err := conn.Write([]byte{1})
			lab.Must(t, err)
		}
		if answer, err := io.ReadAll(conn); string(answer) != "answer" || err != nil {
			t.Fatalf("a request of %d bytes got %q and %v", requestSize, answer, err)
		}
	}
	for range rounds {
		exchange(2)
		exchange(0)
	}
	// A starved relay may be late now and then. One that forgets is late in every round.
	if late := l.Node1.TCPCounter(t, "DelayedACKs"); late >= rounds {
		t.Errorf("%d acknowledgements waited for TCP's timer", late)
	}
}
