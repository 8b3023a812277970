package httpd

import (
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// Limits on a request. Probes and scrapes are a few hundred bytes, sent at once.
const (
	readTimeout = 5 * time.Second
	// writeTimeout is above Prometheus's 10 s. The profiler extends it by the
	// length of a profile.
	writeTimeout = 30 * time.Second
	// idleTimeout keeps a connection between scrapes that are a minute apart.
	idleTimeout    = 90 * time.Second
	maxHeaderBytes = 16 << 10
)

// NewServer returns a server with the daemon's timeouts and limits.
func NewServer(handler http.Handler, log *slog.Logger) *http.Server {
	return newServer(handler, newConns(), log)
}

func newServer(handler http.Handler, conns *conns, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: readTimeout,
		ReadTimeout:       readTimeout,
		WriteTimeout:      writeTimeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ConnState:         conns.track,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}

// server is one listener, with a handler that can be replaced.
type server struct {
	listener *net.TCPListener
	http     *http.Server
	handler  atomic.Pointer[http.Handler]
}

func startServer(listener *net.TCPListener, handler http.Handler, conns *conns, log *slog.Logger) *server {
	s := &server{listener: listener}
	s.handler.Store(&handler)
	s.http = newServer(s, conns, log)
	// Serve waits out a lack of descriptors, and returns only when stop is called.
	conns.busy.Go(func() { _ = s.http.Serve(listener) })
	return s
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	(*s.handler.Load()).ServeHTTP(w, r)
}

// stop lets each accepted connection finish its request. Shutdown would drop one
// that has not been read yet, and so fail a probe during a takeover.
func (s *server) stop() {
	_ = s.listener.Close()
	s.http.SetKeepAlivesEnabled(false)
}
