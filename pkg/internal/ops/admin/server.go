// Package admin is the control socket: read-only HTTP on a unix socket in the
// state directory, through which the tools ask the daemon. Only root can use it.
package admin

import (
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/net/netutil"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/httpd"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

const (
	socketFile     = "admin.sock"
	statusRoute    = "/v1/status"
	endpointsRoute = "/v1/endpoints"
	lostRoute      = "/v1/lost-flows"

	maxClients     = 16
	maxHeaderBytes = 8 << 10
	readTimeout    = 5 * time.Second
	// writeTimeout allows for listing 250,000 endpoints on a busy node.
	writeTimeout = 30 * time.Second
)

// Server answers the tools.
type Server struct {
	listener rootsock.Listener
	http     *http.Server
}

// Listen returns the control socket. Call it once the daemon owns the node. It
// prefers the inherited one, which may be nil, since tools may be waiting in that.
func Listen(stateDir string, inherited net.Listener) (rootsock.Listener, error) {
	path := filepath.Join(stateDir, socketFile)
	if listener, ok := inherited.(*net.UnixListener); ok {
		if _, err := os.Stat(path); err == nil {
			return rootsock.Listener{UnixListener: listener}, nil
		}
		_ = listener.Close() // no one can reach it without its file
	}
	return rootsock.Listen("unix", path)
}

// Serve starts to answer. It calls status and lost from many goroutines.
func Serve(listener rootsock.Listener, status func() Status, lost func() []LostFlow, catalog *Catalog, log *slog.Logger) *Server {
	routes := http.NewServeMux()
	routes.HandleFunc("GET "+statusRoute, func(w http.ResponseWriter, _ *http.Request) {
		reply(w, status())
	})
	routes.HandleFunc("GET "+endpointsRoute, func(w http.ResponseWriter, r *http.Request) {
		reply(w, catalog.endpoints(r.URL.Query().Get("service")))
	})
	routes.HandleFunc("GET "+lostRoute, func(w http.ResponseWriter, _ *http.Request) {
		reply(w, lost())
	})
	server := &http.Server{
		Handler:           routes,
		ReadHeaderTimeout: readTimeout,
		ReadTimeout:       readTimeout,
		WriteTimeout:      writeTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelDebug),
	}
	go func() {
		if err := server.Serve(netutil.LimitListener(listener, maxClients)); !errors.Is(err, http.ErrServerClosed) {
			log.Error("The control socket has stopped", "err", err)
		}
	}()
	return &Server{listener: listener, http: server}
}

type answer interface {
	Status | []Endpoint | []LostFlow
}

func reply[T answer](w http.ResponseWriter, body T) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(body) // a tool that has gone needs no answer
}

// Export returns a copy of the listening socket. The server goes on answering.
func (s *Server) Export() (net.Listener, error) { return httpd.Duplicate(s.listener) }

// Close stops answering. It leaves the socket's file, which may be a successor's.
func (s *Server) Close() error { return s.http.Close() }

// Remove deletes the socket's file.
func Remove(stateDir string) error {
	if err := os.Remove(filepath.Join(stateDir, socketFile)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
