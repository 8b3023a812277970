package echo

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"
)

// Reply is what a server says of a flow.
type Reply struct {
	// Server is the server's name.
	Server string
	// Source is the client as the server sees it, and Local the server's own end.
	Source, Local netip.AddrPort
}

// Conn is one flow to a server: a TCP connection or a connected UDP socket.
// Its methods are for one goroutine at a time.
type Conn struct {
	net.Conn
	// Timeout bounds each wait for the server.
	Timeout time.Duration

	reader   *bufio.Reader // nil for UDP
	greeting Reply
	asked    int
}

// NewConn speaks the protocol over conn.
func NewConn(conn net.Conn, timeout time.Duration) *Conn {
	c := &Conn{Conn: conn, Timeout: timeout}
	if _, datagrams := conn.(net.PacketConn); !datagrams {
		c.reader = bufio.NewReaderSize(conn, 256)
	}
	return c
}

// Read reads what follows the greeting, once Ask or Greeting has returned it.
func (c *Conn) Read(p []byte) (int, error) {
	if c.reader == nil {
		return c.Conn.Read(p)
	}
	return c.reader.Read(p)
}

// Source returns the flow's own address and port.
func (c *Conn) Source() netip.AddrPort { return netip.MustParseAddrPort(c.LocalAddr().String()) }

// Ask makes one round trip and returns what the server says of the flow.
func (c *Conn) Ask() (Reply, error) {
	c.asked++
	request := fmt.Appendf(nil, "%c%d\n", question, c.asked)
	if c.reader != nil {
		if err := c.Echo(request); err != nil {
			return Reply{}, err
		}
		return c.greeting, nil
	}
	if err := c.send(request); err != nil {
		return Reply{}, err
	}
	buffer := make([]byte, 512)
	for {
		n, err := c.Read(buffer)
		if err != nil {
			return Reply{}, err
		}
		// Anything else is a late answer to an earlier question.
		if line, ok := bytes.CutSuffix(buffer[:n], request); ok {
			return parseReply(string(line))
		}
	}
}

// Greeting waits for a TCP server's first line without sending anything.
func (c *Conn) Greeting() (Reply, error) {
	if c.reader == nil {
		return Reply{}, errors.New("a UDP server does not speak first")
	}
	if c.greeting.Server != "" {
		return c.greeting, nil
	}
	if err := c.SetReadDeadline(time.Now().Add(c.Timeout)); err != nil {
		return Reply{}, err
	}
	line, err := c.reader.ReadString('\n')
	if err != nil {
		return Reply{}, fmt.Errorf("read the greeting: %w", err)
	}
	c.greeting, err = parseReply(line)
	return c.greeting, err
}

// Echo sends a payload and checks that it comes back intact. Over UDP it is one
// datagram, which must not start with a question mark. Over TCP it must fit the
// socket buffers; Stream has no such limit.
func (c *Conn) Echo(payload []byte) error {
	if err := c.send(payload); err != nil {
		return err
	}
	got, err := c.receive(len(payload))
	if err != nil {
		return err
	}
	if !bytes.Equal(got, payload) {
		return fmt.Errorf("sent %d bytes and got back %d that differ", len(payload), len(got))
	}
	return nil
}

func (c *Conn) send(payload []byte) error {
	if err := c.SetDeadline(time.Now().Add(c.Timeout)); err != nil {
		return err
	}
	_, err := c.Write(payload)
	return err
}

func (c *Conn) receive(size int) ([]byte, error) {
	buffer := make([]byte, size+1) // the spare byte shows a datagram that grew
	if c.reader == nil {
		n, err := c.Read(buffer)
		return buffer[:n], err
	}
	if _, err := c.Greeting(); err != nil {
		return nil, err
	}
	n, err := io.ReadFull(c, buffer[:size])
	return buffer[:n], err
}

func parseReply(line string) (Reply, error) {
	if fields := strings.Fields(line); len(fields) == 3 {
		source, sourceErr := netip.ParseAddrPort(fields[1])
		local, localErr := netip.ParseAddrPort(fields[2])
		if sourceErr == nil && localErr == nil {
			return Reply{Server: fields[0], Source: source, Local: local}, nil
		}
	}
	return Reply{}, fmt.Errorf("%q is no echo server's greeting", line)
}
