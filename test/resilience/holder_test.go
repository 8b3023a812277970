package resilience

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

// holderRole makes this binary one end of many connections: "serve", or "ADDRESS COUNT".
const (
	holderRole = "SLUICE_TEST_HOLDER"
	holderPort = 7000
)

func playHolder(role string) error {
	if role == "serve" {
		return serveHeld()
	}
	var to string
	var count int
	if _, err := fmt.Sscan(role, &to, &count); err != nil {
		return err
	}
	dialer := net.Dialer{Timeout: lab.Patience, KeepAlive: -1}
	conns := make([]*echo.Conn, count)
	for i := range conns {
		conn, err := dialer.Dial("tcp", to)
		if err != nil {
			return err
		}
		conns[i] = echo.NewConn(conn, lab.Patience)
		if _, err := conns[i].Ask(); err != nil {
			return err
		}
	}
	fmt.Println("ready")
	_, _ = io.Copy(io.Discard, os.Stdin)
	for i, conn := range conns {
		if err := conn.Echo(echo.Payload(uint64(i), 100)); err != nil {
			return fmt.Errorf("connection %d from %s: %w", i, conn.Source(), err)
		}
		_ = conn.Close()
	}
	// The pod is unplugged next, and its last acknowledgements must be out by then.
	time.Sleep(time.Second)
	return nil
}

func serveHeld() error {
	listener, err := (&net.ListenConfig{KeepAlive: -1}).Listen(context.Background(), "tcp", fmt.Sprint(":", holderPort))
	if err != nil {
		return err
	}
	fmt.Println("ready")
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			fmt.Fprintln(conn, "held", conn.RemoteAddr(), conn.LocalAddr())
			// Plain interfaces keep io.Copy from taking a pipe for each connection.
			_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 256))
		}()
	}
}
