package compat

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// An upload sends random bytes to answerWithDigest, which shows whether any was lost, repeated or changed.
type upload struct {
	conn *net.TCPConn
	sent hash.Hash
}

func answerWithDigest(conn *net.TCPConn) {
	received := sha256.New()
	_, _ = io.Copy(received, conn)
	_, _ = conn.Write(received.Sum(nil))
}

func startUpload(t *testing.T, from *lab.Host, to netip.AddrPort) *upload {
	t.Helper()
	conn, err := from.Dial(lab.TCP, to, lab.Patience)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	u := &upload{conn.Conn.(*net.TCPConn), sha256.New()}
	lab.Must(t, u.send(100, lab.Patience))
	return u
}

func (u *upload) send(size int, timeout time.Duration) error {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	_ = u.conn.SetWriteDeadline(time.Now().Add(timeout))
	n, err := u.conn.Write(data)
	u.sent.Write(data[:n])
	return err
}

// fillBuffers sends more than the buffers on the way to a server that does not read can take.
func (u *upload) fillBuffers(t *testing.T) {
	t.Helper()
	var err error
	for mebibytes := 0; mebibytes < 256 && err == nil; mebibytes++ {
		err = u.send(1<<20, time.Second)
	}
	if lab.OutcomeOf(err) != lab.Dropped {
		t.Fatalf("a write that nobody reads ended with %v, want a timeout", err)
	}
}

// finish ends the upload, and returns an error unless the server got just what was sent.
func (u *upload) finish() error {
	_ = u.conn.CloseWrite() // This fails if the stream has ended already.
	_ = u.conn.SetReadDeadline(time.Now().Add(2 * lab.Patience))
	got, err := io.ReadAll(u.conn)
	if err != nil {
		return err
	}
	want := u.sent.Sum(nil)
	if !bytes.Equal(got, want) {
		return fmt.Errorf("the server's digest is %x, want %x", got, want)
	}
	return nil
}
