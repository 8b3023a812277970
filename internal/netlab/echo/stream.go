package echo

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"time"
)

const chunk = 32 << 10

// Pattern returns an endless stream of bytes that depends only on the seed, so
// that a receiver can check every byte without being told what was sent.
func Pattern(seed uint64) io.Reader {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	return rand.NewChaCha8(key)
}

// Payload returns size bytes of a pattern, fit for Conn.Echo.
func Payload(seed uint64, size int) []byte {
	payload := make([]byte, size)
	_, _ = Pattern(seed).Read(payload)
	if size > 0 && payload[0] == question {
		payload[0]++
	}
	return payload
}

// Verify reads size bytes and checks that they are the seed's pattern.
func Verify(r io.Reader, seed uint64, size int64) error {
	pattern := Pattern(seed)
	got, want := make([]byte, min(chunk, size)), make([]byte, min(chunk, size))
	for done := int64(0); done < size; {
		n, err := r.Read(got[:min(int64(len(got)), size-done)])
		_, _ = pattern.Read(want[:n])
		if !bytes.Equal(got[:n], want[:n]) {
			return fmt.Errorf("the stream is corrupt between bytes %d and %d", done, done+int64(n))
		}
		done += int64(n)
		if err != nil && done < size {
			return fmt.Errorf("after %d of %d bytes: %w", done, size, err)
		}
	}
	return nil
}

// Stream sends size bytes of a pattern over TCP while it checks their echo. It
// fails when nothing has come back for the connection's Timeout.
func (c *Conn) Stream(seed uint64, size int64) error {
	if _, err := c.Greeting(); err != nil {
		return err
	}
	if err := c.SetWriteDeadline(time.Time{}); err != nil {
		return err
	}
	sent := make(chan error, 1)
	go func() {
		_, err := io.CopyN(c.Conn, Pattern(seed), size)
		sent <- err
	}()
	err := Verify(impatientReader{c}, seed, size)
	if err != nil {
		_ = c.SetWriteDeadline(time.Now()) // frees a blocked sender
	}
	return errors.Join(err, <-sent)
}

// impatientReader gives each read the connection's Timeout.
type impatientReader struct{ conn *Conn }

func (r impatientReader) Read(p []byte) (int, error) {
	if err := r.conn.SetReadDeadline(time.Now().Add(r.conn.Timeout)); err != nil {
		return 0, err
	}
	return r.conn.Read(p)
}
